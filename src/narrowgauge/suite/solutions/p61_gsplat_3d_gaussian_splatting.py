from torch import Tensor

from narrowgauge.suite.problems.p61_gsplat_3d_gaussian_splatting import Lens, distribute
from narrowgauge.suite.solutions._link import Kernels


def solution(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    image_width: int,
    image_height: int,
    eps2d: float = 0.3,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    camera_model: str = "pinhole",
) -> tuple[Tensor, ...]:
    lens = Lens(image_width, image_height, eps2d, near_plane, far_plane)
    shapes, looks, cameras = (means, quats, scales), (opacities, colors), (viewmats, Ks)
    return distribute(Kernels(), shapes, looks, cameras, lens, camera_model)
