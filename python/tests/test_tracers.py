"""torch's tracers, compiler and autocast. Each is given new inputs, so a constant in a trace shows."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, linearize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from keopsc import Engine, Reduction
from keopsc.torch import Genred, LazyTensor, Vi, Vj, _autograd, _solve, cluster

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:Attempted to insert a get_attr",
    "error::torch.jit.TracerWarning",
)

CONV = Reduction('Exp(-SqDist(x,y)/l)*b  # a "comment" \\ é\n', i="x", j="y b")
GENRED = Genred("Exp(-SqDist(x,y)*2)*b", ["x=Vi(2)", "y=Vj(2)", "b=Vj(1)"], axis=1)
ENGINE = Engine("interpreter", threads=1)


def arrays(seed, n=4, m=5, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.rand(shape, generator=generator, dtype=dtype) for shape in [(n, 2), (m, 2), (m, 1)])


def distances(x, y):
    return (x[..., None, :] - y[..., None, :, :]).square().sum(-1)


def dense(x, y, b):
    return (-2 * distances(x, y)).exp() @ b


def by_formula(x, y, b):
    return CONV(x=x, y=y, b=b, l=0.5, engine=ENGINE)


def by_genred(x, y, b):
    return GENRED(x, y, b)


def made_inside(x, y, b):
    return Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b")(x=x, y=y, b=b, l=0.5)


def lazy(x, y, b):
    return (-((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1) / 0.5).exp() @ b


def log_sum(x, y, b):
    return (Vi(x).sqdist(Vj(y)) * -2).logsumexp(1, weight=Vj(b)).exp()


def nearest(x, y, b):
    values, indices = Vi(x).sqdist(Vj(y)).Kmin_argKmin(2, 1)
    return values * b[indices, 0]


def dense_nearest(x, y, b):
    values, indices = distances(x, y).topk(2, largest=False)
    return values * b[indices, 0]


def solved(x, y, b):
    return (-Vi(y).sqdist(Vj(y))).exp().solve(Vi(b), alpha=0.5, eps=1e-13) * x.sum()


def dense_solved(x, y, b):
    return torch.linalg.solve((-distances(y, y)).exp() + 0.5 * torch.eye(len(y)), b) * x.sum()


FORMS = [(form, dense) for form in (by_formula, by_genred, made_inside, lazy, log_sum)]
FORMS += [(nearest, dense_nearest), (solved, dense_solved)]
each_form = pytest.mark.parametrize(("function", "reference"), FORMS, ids=[form.__name__ for form, _ in FORMS])


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, b):
        return self.function(x, y, b)


def with_gradients(function, inputs):
    inputs = [array.clone().requires_grad_() for array in inputs]
    value = function(*inputs)
    return value, torch.autograd.grad(value.square().sum(), inputs)


def jit_trace():
    return getattr(torch.jit, "trace", None) or pytest.skip("this torch has no TorchScript")


def exported(function, inputs):
    points, sources = torch.export.Dim("n", min=3), torch.export.Dim("m", min=3)
    shapes = [{0: points}, {0: sources}, {0: sources}]
    return torch.export.export(Module(function), inputs, dynamic_shapes=shapes, strict=False).module()


def compiled(function, inputs=None, backend="aot_eager", **options):
    torch.compiler.reset()
    is_whole = torch.__version__ >= "2.13" or function in (by_formula, by_genred, made_inside)
    return torch.compile(function, fullgraph=is_whole, backend=backend, **options)


TRACERS = {
    "trace": lambda function, inputs: jit_trace()(function, inputs),
    "make_fx": lambda function, inputs: make_fx(function)(*(array.requires_grad_() for array in inputs)),
    "symbolic": lambda function, inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
    "export": exported,
    "compile": compiled,
}


@each_form
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_gives_the_new_inputs_answer_and_gradients(tracer, function, reference):
    traced = TRACERS[tracer](function, arrays(0))
    for inputs in [arrays(1), arrays(2, *((4, 5) if tracer == "make_fx" or function is solved else (7, 6)))]:
        assert_close(with_gradients(traced, inputs), with_gradients(reference, inputs))


@each_form
def test_linearize_gives_what_jvp_gives(function, reference):
    assert_close(linearize(function, *arrays(0))[1](*arrays(1)), jvp(reference, arrays(0), arrays(1))[1])


@each_form
def test_meta_tensors_give_shapes(function, reference):
    value, gradients = with_gradients(function, [array.to("meta") for array in arrays(0)])
    assert value.is_meta and value.shape == reference(*arrays(0)).shape
    assert [own.shape for own in gradients] == [array.shape for array in arrays(0)]


@pytest.mark.parametrize("function", [by_formula, log_sum])
def test_a_traced_graph_has_every_mode_and_order(function):
    graph = make_fx(function)(*(array.requires_grad_() for array in arrays(0)))
    (x, y, b), tangent = arrays(1), arrays(2)[0]

    def forward_mode(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent), y, b)).tangent

    for transform in [
        forward_mode,
        lambda f: torch.func.hessian(lambda x: f(x, y, b).sum())(x),
        lambda f: vmap(f, (0, None, None))(torch.stack([x, tangent]), y, b),
        lambda f: torch.autograd.functional.hessian(lambda x: f(x, y, b).sum(), x, vectorize=True),
    ]:
        assert_close(transform(graph), transform(dense))


@pytest.mark.parametrize("function", [by_formula, log_sum, nearest, solved])
def test_opcheck(function, monkeypatch):
    calls = []
    for name, operator in [("reduce", _autograd.operator), ("solve", _solve.operator)]:
        call = operator.call
        monkeypatch.setattr(operator, "call", lambda *own, n=name, c=call: calls.append((n, own)) or c(*own))
    with_gradients(function, arrays(0))
    monkeypatch.undo()
    assert len(calls) >= 2
    for name, (text, tensors, numbers) in calls:
        tensors = [tensor.detach().clone().requires_grad_() for tensor in tensors]
        torch.library.opcheck(getattr(torch.ops.keopsc, name).default, (text, tensors, numbers))


@pytest.mark.slow
def test_inductor_compiles_a_step_once_for_any_size():
    step = compiled(lambda x, y, b: lazy(x * 2, y, b).sin(), backend="inductor", dynamic=True)
    for seed, stance in enumerate([False, True]):
        inputs = arrays(seed, 4 + 3 * seed, 5 + 4 * seed)
        with torch._dynamo.config.patch(error_on_recompile=stance):
            assert_close(
                with_gradients(step, inputs), with_gradients(lambda x, *rest: dense(x * 2, *rest).sin(), inputs)
            )


def test_a_compiled_function_follows_its_numbers():
    x, y, b = arrays(0)
    step = compiled(lambda width: CONV(x=x, y=y, b=b, l=width) + (-Vi(x).sqdist(Vj(y)) / width).exp() @ b)
    for width in np.linspace(0.3, 2, 12 if torch.__version__ >= "2.13" else 3).tolist():
        assert_close(step(width), 2 * (-distances(x, y) / width).exp() @ b)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled])
def test_tensors_on_either_side_of_a_lazy_operator(wrap):
    def function(d, s):
        return (s * d - d / s + (s - d) + s / (d + s) + d**s + s**d + (d < s) + 2 * (s <= d) * s).sum(1)

    x, y, b = arrays(0)
    found = wrap(lambda x, y, s: function(Vi(x).sqdist(Vj(y)), s))(x, y, b[0])
    assert_close(found[:, 0], function(distances(x, y), b[0]))


def test_a_compiled_transform():
    def slopes(f):
        return lambda x, y, b: vmap(grad(lambda x: f(x, y, b).sum()))(torch.stack([x, 2 * x]))

    assert_close(compiled(slopes(by_formula))(*arrays(0)), slopes(dense)(*arrays(0)))


def test_symbolic_shapes_of_batches_matrices_and_ranks():
    ranked = Reduction("MatVecMult(w,x-y)", "KMin", k=2, over="i", i="x", j="y", aliases="w=Pm(6)")
    terms = Reduction("x*y+c", "None", i="x", j="y", ij="c")
    for function, shapes in [
        (lambda x, y, w: ranked(x=x, y=y, w=w), lambda n, m, b: [(b, 1, n, 2), (m + 9, m, 2), (3, 2)]),
        (lambda x, y, c: terms(x=x, y=y, c=c), lambda n, m, b: [(n,), (b, m, 1), (n, m, 1)]),
    ]:
        graph = make_fx(lambda *own, f=function: torch.ones(f(*own).shape), tracing_mode="symbolic")
        traced, inputs = graph(*map(torch.rand, shapes(4, 5, 6))), list(map(torch.rand, shapes(7, 8, 9)))
        assert traced(*inputs).shape == function(*inputs).shape


@pytest.mark.parametrize("tracer", ["trace", "make_fx", "compile"])
def test_ranges_plans_and_out_are_traced_too(tracer):
    plan = CONV.plan(dict(zip("xyb", arrays(0), strict=True)), l=0.5)

    def function(x, y, b, ranges):
        bands, intervals, ends = ranges[:, :2], ranges[:, 2:], torch.ones(1, dtype=torch.int64)
        kept = GENRED(x, y, b, ranges=(bands, ends, intervals, intervals, ends, bands))
        whole = CONV(x=x, y=y, b=b, l=0.5, out=torch.empty_like(kept)) + plan(x=x, y=y, b=b, l=0.5)
        return whole + kept + CONV(x=x, y=y, b=b, l=0.5, ranges=ranges)

    inputs = (*arrays(0), torch.tensor([[0, 4, 0, 2]]))
    traced = make_fx(function)(*inputs) if tracer == "make_fx" else None
    with pytest.warns() if tracer == "trace" else torch.no_grad():
        traced = traced or TRACERS[tracer](function, inputs)
    x, y, b = arrays(1)
    assert_close(traced(x, y, b, torch.tensor([[0, 4, 1, 4]])), 2 * dense(x, y, b) + 2 * dense(x, y[1:4], b[1:4]))


def test_clusters_refuse_a_trace_and_work_under_grad():
    x = arrays(0)[0]
    with pytest.raises(RuntimeError, match="a trace would not repeat"):
        make_fx(lambda x: cluster.grid_cluster(x, 0.5))(x)
    slope = grad(lambda x: (x[:, 0] * cluster.grid_cluster(x, 0.5)).sum())(x)
    assert_close(slope[:, 0], cluster.grid_cluster(x, 0.5).double())


def test_saved_programs_run_in_another_process(tmp_path, program):
    torch.export.save(torch.export.export(Module(by_formula), arrays(0)), tmp_path / "program.pt2")
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(by_formula, arrays(0)).save(str(tmp_path / "script.pt"))
    torch.save((arrays(1), dense(*arrays(1))), tmp_path / "case.pt")
    source = """
        import os, torch, keopsc.torch
        os.chdir(os.environ["FOLDER"])
        inputs, expected = torch.load("case.pt")
        scripts = [torch.jit.load("script.pt")] if os.path.exists("script.pt") else []
        programs = [torch.export.load("program.pt2").module(), *scripts]
        print(all(torch.allclose(own(*inputs), expected) for own in programs))
    """
    assert program(source, FOLDER=str(tmp_path)) == "True\n"


def test_the_text_of_a_saved_call_keeps_its_meaning():
    recipe = (
        '[["parse", "x*y*l", "Sum", null, null, "j", [], "block", 0.0, null, 0.0, "exact"], '
        '["bind", [["l", "param"], ["x", "i"], ["y", "j"]]], ["derive", true, [1], ["e"]], ["settle"]]'
    )
    text = f'{recipe}\nnumber tensor tensor number \nranges\n\n["interpreter", 1, null, null]'
    tensors = [torch.ones(1, 1), torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0, 1, 1, 3]])]
    assert torch.ops.keopsc.reduce(text, tensors, [10.0, 2.0])[0].item() == 120


@pytest.mark.parametrize("function", [by_formula, by_genred, lazy, log_sum, "graph", "compiled", "grad"])
def test_autocast_computes_in_float32(function):
    (x, y, b), layer = arrays(0, dtype=torch.float32), torch.nn.Linear(2, 2)
    if function == "grad":
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(
                *(
                    grad(lambda x, f=f: f(x).sum())(x)
                    for f in (lambda x: lazy(layer(x), y, b), lambda x: lazy(layer(x).float(), y, b))
                )
            )
        return
    special = {"graph": lambda: make_fx(by_formula)(x, y, b), "compiled": lambda: compiled(lazy)}
    function = special[function]() if function in special else function
    with torch.autocast("cpu", torch.bfloat16):
        points = layer(x)
        found = function(points, y, b)
    expected = dense(points.float(), y, b)
    assert points.dtype == torch.bfloat16
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(own.sum(), layer.weight, retain_graph=True) for own in (found, expected)))
