"""From a JAX function and its arguments to the text of a module."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from shardviz.axes.forms import as_mesh
from shardviz.errors import InputError, unknown
from shardviz.programs.shardy.internals import with_shardy

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def as_platform(platform: str | None) -> str:
    """By default, the one that JAX itself would lower for here."""
    if platform is None:
        import jax.extend

        backend = jax.extend.backend.get_backend()
        if backend.platform != "gpu":
            return backend.platform if backend.platform in PLATFORMS else "cpu"
        return "rocm" if "rocm" in backend.platform_version.lower() else "cuda"
    if platform not in (*PLATFORMS, "gpu"):
        raise unknown("platform", platform, PLATFORMS)
    return "cuda" if platform == "gpu" else platform


def abstract_mesh(mesh: Any, arguments: Any) -> Any:
    """The mesh that was passed, else the first argument's, else the current one; or None."""
    import jax
    from jax.sharding import AbstractMesh, Mesh, NamedSharding

    if mesh is None:
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
        meshes = (one.mesh for one in shardings if isinstance(one, NamedSharding))
        mesh = next((one for one in meshes if not one.empty), jax.sharding.get_abstract_mesh())
    if isinstance(mesh, AbstractMesh | Mesh):
        return None if mesh.empty else mesh.abstract_mesh
    shape = as_mesh(mesh).shape
    return AbstractMesh(tuple(shape.values()), tuple(shape))


def lowered_text(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mesh: Any, platform: str
) -> str:
    import jax

    if isinstance(function, jax.stages.Lowered | jax.stages.Compiled | jax.stages.Traced):
        raise InputError(
            f"from_jax takes the jitted function and its arguments, not a {type(function).__name__}"
            ". For a lowered one, use from_mlir(lowered.as_text(debug_info=True))."
        )
    if not callable(function):
        raise InputError(
            f"from_jax takes a jitted function, not a {type(function).__name__}. "
            "For a module's text or file, use from_mlir."
        )
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    # Errors in tracing are the function's own, and JAX's tracebacks lead to their line.
    with with_shardy(), jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext():
        traced = jitted.trace(*args, **kwargs)
        try:
            return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
        except (ValueError, NotImplementedError, RuntimeError) as error:
            raise InputError(
                f"JAX cannot lower the function for {platform}: {error}\nIf the platform is the "
                "cause, pass another as platform=. Callbacks need a mesh of devices that exist."
            ) from error
