// The host's side of torch's rendezvous: its own exchange, over the store of a group that it finds by name.
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/symm_mem/CUDASymmetricMemoryUtils.hpp>

// Returns null, or what went wrong.
extern "C" const char *exchange(const char *name, int64_t own, int64_t *everyone) {
    // As in torch, all groups share it.
    static c10d::symmetric_memory::StoreExchange steps("CUDASymmetricMemory");
    static thread_local std::string problem;
    try {
        auto group = c10d::resolve_process_group(name);
        int rank = group->getRank(), ranks = group->getSize();
        auto values = steps.all_gather(group->getStore(), rank, ranks, own);
        steps.barrier(group->getStore(), rank, ranks);
        std::copy(values.begin(), values.end(), everyone);
        return nullptr;
    } catch (const std::exception &error) {
        problem = error.what();
        return problem.c_str();
    }
}
