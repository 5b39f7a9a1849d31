"""The releases that the tests have passed with: those of constraints.txt and of constraints-newest.txt."""

from typing import NamedTuple

from packaging.version import Version


class Range(NamedTuple):
    """Major and minor numbers. Both ends are included."""

    oldest: str
    newest: str

    def __contains__(self, version: object) -> bool:
        release = Version(str(version)).release[:2]
        return Version(self.oldest).release <= release <= Version(self.newest).release

    def __str__(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"


TESTED = {
    "torch": Range("2.11", "2.16"),
    "triton": Range("3.6", "3.9"),
    "transformers": Range("5.17", "5.27"),
    "accelerate": Range("1.16", "1.16"),
    "peft": Range("0.21", "0.22"),
    "trl": Range("1.16", "1.20"),
    "torchtitan": Range("0.3", "0.4"),
}
