"""Small JAX models with abstract arguments, under each kind of parallelism; and helpers."""

import functools
import inspect
from dataclasses import dataclass

import shardviz as sv
from tests.references import require

jax = require("jax")
jnp, P = jax.numpy, jax.P
RELEASE = jax.__version_info__[:3]


def auto_mesh(sizes, names):
    return jax.sharding.AbstractMesh(sizes, names, (jax.sharding.AxisType.Auto,) * len(sizes))


MESH = auto_mesh((2, 4), ("data", "model"))
# The axes of (the batch, a weight's model dim, a weight's hidden dim).
PARALLELISMS = {
    "data": (("data", "model"), None, None),
    "tensor": (None, None, "model"),
    "fully_sharded": (("data", "model"), ("data", "model"), None),
    "mixed": ("data", "data", "model"),
}


def array(shape, *spec, mesh=MESH, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


def line_of(function, words):
    """The number of the one line of a function that has these words."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + index for index, line in enumerate(lines) if words in line)
    return number


def analyze(function, *args, **options):
    return sv.programs.from_jax(jax.jit(function), *args, **options)


def rows(report, *columns):
    return list(report.collectives.sort_values("order")[list(columns)].itertuples(False, None))


def codes(report):
    return {finding.code for finding in report.findings}


def mlp(weights, x):
    hidden = jax.nn.gelu(x @ weights["up"], approximate=False)
    return hidden @ weights["down"]


def attention(weights, x):
    heads = (*x.shape[:2], -1, 16)
    q = (x @ weights["q"]).reshape(heads)
    k = (x @ weights["k"]).reshape(heads)
    v = (x @ weights["v"]).reshape(heads)
    scores = jnp.einsum("bshd,bthd->bhst", q, k) / 4
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
    mixed = jnp.einsum("bhst,bthd->bshd", jax.nn.softmax(scores), v)
    return mixed.reshape(*x.shape[:2], -1) @ weights["out"]


def experts(weights, x):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ weights["router"]), 2)
    routes = jax.nn.one_hot(chosen, weights["router"].shape[1], dtype=x.dtype)
    sent = jnp.einsum("bske,bsd->ebsd", routes, x)
    hidden = jax.nn.relu(jnp.einsum("ebsd,edf->ebsf", sent, weights["experts_up"]))
    answers = jnp.einsum("ebsf,efd->ebsd", hidden, weights["experts_down"])
    return jnp.einsum("bsk,bske,ebsd->bsd", gates, routes, answers)


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6)


def loss(weights, tokens, batch):
    x = jax.lax.with_sharding_constraint(weights["embedding"][tokens], P(batch))
    for index, layer in enumerate(weights["layers"]):
        with jax.named_scope(f"layer{index}"):
            x = x + attention(layer, norm(x))
            x = jax.lax.with_sharding_constraint(x + mlp(layer, norm(x)), P(batch))
    scores = jax.nn.log_softmax(norm(x) @ weights["embedding"].T)
    return -jnp.take_along_axis(scores, tokens[..., None], -1).mean()


def training_step(state, tokens, batch):
    weights, means, squares = state
    value, gradients = jax.value_and_grad(loss)(weights, tokens, batch)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, squares, gradients)
    size = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients)))
    weights = jax.tree.map(lambda w, m, s: w - m / (jnp.sqrt(s) + size), weights, means, squares)
    return (weights, means, squares), value


@dataclass
class Sizes:
    mesh: object = MESH
    layers: int = 1
    batch: int = 16
    length: int = 8
    width: int = 64
    vocabulary: int = 128


def sharded(model, parallelism, sizes=None):
    """One of the models above, jitted, and then its abstract arguments."""
    sizes = sizes or Sizes()
    (batch, outer, inner), width = PARALLELISMS[parallelism], sizes.width

    def tensor(shape, *spec, dtype="float32"):
        return array(shape, *spec, mesh=sizes.mesh, dtype=dtype)

    layer = {name: tensor((width, width), outer, inner) for name in "qkv"}
    layer["out"] = tensor((width, width), inner, outer)
    layer["up"] = tensor((width, 4 * width), outer, inner)
    layer["down"] = tensor((4 * width, width), inner, outer)
    if model is training_step:
        embedding = tensor((sizes.vocabulary, width), inner, outer)
        weights = {"embedding": embedding, "layers": [layer] * sizes.layers}
        tokens = tensor((sizes.batch, sizes.length), batch, dtype="int32")
        return jax.jit(functools.partial(model, batch=batch)), (weights,) * 3, tokens
    layer["router"] = tensor((width, 8), outer)
    layer["experts_up"] = tensor((8, width, 2 * width), inner, outer)
    layer["experts_down"] = tensor((8, 2 * width, width), inner, None, outer)
    return jax.jit(model), layer, tensor((sizes.batch, sizes.length, width), batch)
