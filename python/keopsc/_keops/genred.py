"""Reductions and linear systems from a formula and its aliases."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from .._inputs import adopted
from .._routine import Declared, Routine, declarations, destinations, parse
from .._setting import check_terms
from .._system import System
from .._tracing import constant, shape_of
from . import options
from .library import Library


@constant
def routine_of(
    formula: str,
    aliases: tuple[str, ...],
    reduce: str,
    axis: int,
    k: int | None,
    weight: str | None,
    numerics: options.Numerics,
) -> Routine:
    """Programs make their reductions anew at every step, so this is what keeps kernels loaded."""
    if axis not in (0, 1):
        raise ValueError(f"`axis` must be 0 or 1, not {axis!r}")
    routine = parse(formula, reduce, k, weight, "ij"[axis], aliases, *numerics)
    variables = declarations(aliases, formula, weight)
    for position in set(range(len(variables))).difference(variables):
        raise ValueError(f"no alias declares argument {position}")
    return routine.bind([(variable.name, variable.role) for variable in variables.values()])


def needed_terms(routine: Routine, arrays: Sequence[Any], axis: int, k: int | None) -> int:
    """How many pairs each row must have. It checks that there are so many points."""
    if True not in routine.are_indices:
        return 0
    for place, array in enumerate(arrays):
        if routine.variables[place].role == "ij"[axis] and getattr(array, "ndim", 0) > 1:
            check_terms(k or 1, shape_of(array)[-2])
    return k or 1


def results(routine: Routine, outputs: Sequence[Any]) -> Any:
    """The outputs as pykeops gives them, with 0 for an index that is missing."""
    if True in routine.are_indices:
        indices = outputs[-1]
        indices *= indices >= 0
    return outputs[0] if len(outputs) == 1 else outputs


class _Compiled:
    """Pickles as the description of its routine."""

    _library: ClassVar[Library]
    _description: tuple[Any, ...]

    def _describe(self, formula: str, aliases: Iterable[str], reduce: str, axis: int, *others: Any) -> None:
        if isinstance(aliases, str):
            raise TypeError("`aliases` must be a list of strings")
        self.formula, self.aliases, self.reduction_op, self.axis = formula, list(aliases), reduce, axis
        self._description = (formula, tuple(self.aliases), reduce, axis, *others)
        self._routine = routine_of(*self._description)
        self.nargs = len(self._routine.variables)

    def _check_count(self, arrays: tuple[Any, ...]) -> None:
        if len(arrays) != len(self._routine.variables):
            names = ", ".join(variable.name for variable in self._routine.variables)
            raise TypeError(f"the reduction takes {self.nargs} arrays ({names}), not {len(arrays)}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_routine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._routine = routine_of(*self._description)


class Genred(_Compiled):
    """A reduction of a formula, to be called with one array for each alias.

    Args:
        formula: As in "Exp(-SqDist(x,y))*b".
        aliases: As in ["x=Vi(3)", "y=Vj(3)", "b=Vj(1)"].
        reduction_op: "Sum", "LogSumExp", "ArgKMin" and so on.
        axis: 0 reduces over i, and 1 over j.
        opt_arg: K, for the `KMin` family.
        formula2: The weight of `LogSumExp` or `SumSoftMaxWeight`.
        dtype_acc, use_double_acc, sum_scheme: How terms are added up.
        tolerance, accuracy, precision: As in `keopsc.Reduction`. pykeops lacks them.

    The other options have no effect.
    """

    def __init__(
        self,
        formula: str,
        aliases: Iterable[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        cuda_type: Any = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = False,
        use_fast_math: bool = True,
        *,
        tolerance: float = 0.0,
        accuracy: float | None = None,
        precision: str = "exact",
    ) -> None:
        self.opt_arg = opt_arg
        numerics = options.numerics(dtype_acc, use_double_acc, sum_scheme, tolerance, accuracy, precision)
        self._describe(formula, aliases, reduction_op, axis, opt_arg, formula2, numerics)

    def __call__(
        self, *args: Any, backend: str = "auto", device_id: int = -1, ranges: Any = None, out: Any = None
    ) -> Any:
        """Runs it. `backend` is "auto", "CPU" or "GPU", and `ranges` are as `cluster.from_matrix` gives them."""
        routine = self._routine
        if len(args) != len(routine.variables):
            self._check_count(args)
        arrays = adopted(routine, args)
        setting = options.setting(
            self.axis, needed_terms(routine, arrays, self.axis, self.opt_arg), backend, device_id, ranges
        )
        return results(routine, type(self)._library.run(routine, setting, arrays, destinations(out)))


class KernelSolve(_Compiled):
    """Solves (alpha + K)·a = b, where K·a is the sum of a formula that is linear in a.

    K must be symmetric. `varinvalias` names the linear variable, and a call gives b in its place.
    The other arguments are those of `Genred`.
    """

    def __init__(
        self,
        formula: str,
        aliases: Iterable[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = None,
        dtype: Any = None,
        cuda_type: Any = None,
        use_fast_math: bool = True,
        *,
        opt_arg: None = None,
        accuracy: float | None = None,
        precision: str = "exact",
    ) -> None:
        numerics = options.numerics(dtype_acc, use_double_acc, sum_scheme, accuracy=accuracy, precision=precision)
        self._describe(formula, aliases, "Sum", axis, None, None, numerics)
        self.varinvalias = varinvalias
        names = [variable.name for variable in self._routine.variables]
        places = [place for place, name in enumerate(names) if name == varinvalias.strip()]
        places = places or list(declarations([], varinvalias))
        if not places or places[0] >= len(names):
            raise ValueError(f"`{varinvalias}` is not among the variables, {', '.join(names)}")
        self.varinvpos = places[0]

    def __call__(
        self,
        *args: Any,
        backend: str = "auto",
        device_id: int = -1,
        alpha: Any = 1e-10,
        eps: float | None = None,
        ranges: Any = None,
    ) -> Any:
        """Gives a, whose true relative residual is within `eps`, or raises `LinAlgError`.

        The default solves to 1e-6, and accepts a residual of up to 1e-3 where rounding leaves that.
        """
        self._check_count(args)
        setting = options.setting(self.axis, 0, backend, device_id, ranges)
        return self._library.solve(
            System(self._routine, setting, self.varinvpos, eps), adopted(self._routine, args), alpha
        )


class Shorthands:
    """The `generic_*` functions. Their `output` is an alias such as "a=Vi(3)", which says what is left."""

    def __init__(self, genred: type[Genred]) -> None:
        self._genred = genred

    def _make(self, reduce: str, formula: str, output: str, aliases: Iterable[str], kwargs: dict[str, Any]) -> Genred:
        left: Declared | None = next(iter(declarations([output]).values()), None)
        if left is None or left.role not in ("i", "j"):
            raise ValueError(f"`output` must be an alias such as 'a=Vi(3)' or 'a=Vj(3)', not {output!r}")
        if reduce == "ArgKMin":
            kwargs["opt_arg"] = left.dim
        return self._genred(formula, aliases, reduce, int(left.role == "i"), **kwargs)

    def generic_sum(self, formula: str, output: str, *aliases: str, **kwargs: Any) -> Genred:
        """A `Genred` that sums over the index that `output` lacks."""
        return self._make("Sum", formula, output, aliases, kwargs)

    def generic_logsumexp(self, formula: str, output: str, *aliases: str, **kwargs: Any) -> Genred:
        """A `Genred` that takes the log-sum-exp over the index that `output` lacks."""
        return self._make("LogSumExp", formula, output, aliases, kwargs)

    def generic_argmin(self, formula: str, output: str, *aliases: str, **kwargs: Any) -> Genred:
        """A `Genred` that finds the least term over the index that `output` lacks."""
        return self._make("ArgMin", formula, output, aliases, kwargs)

    def generic_argkmin(self, formula: str, output: str, *aliases: str, **kwargs: Any) -> Genred:
        """A `Genred` that finds as many of the least terms as `output` has components."""
        return self._make("ArgKMin", formula, output, aliases, kwargs)
