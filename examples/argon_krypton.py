"""Molecular dynamics of liquid argon and krypton in a periodic box, by Lennard-Jones forces with a cut-off.

    python examples/argon_krypton.py [ATOMS [STEPS]]

Lengths are in argon's σ, energies in its ε, and masses in its mass.
"""

import sys
import time

import keopsc
import numpy as np

DENSITY, TEMPERATURE, CUTOFF, STEP = 0.7, 1.2, 2.8, 0.004
# Argon has σ = 3.405 Å, ε/k = 119.8 K and 39.95 u. Krypton has 3.633 Å, 167.0 K and 83.80 u.
SIGMA = np.array([1, 3.633 / 3.405])
EPSILON = np.array([1, 167.0 / 119.8])
MASS = np.array([1, 83.80 / 39.95])

PAIR = """
    d = Mod(x - y, side, -side/2);
    entry = Lookup(table, 2*s + t, 3);   # ε, σ², and the energy at the cut-off
    r2 = SqNorm2(d);
    near = r2 < cutoff*cutoff;
    u = Pow(Elem(entry, 1) / r2, 3);
"""
FORCES = keopsc.Reduction(
    PAIR + "near * 24*Elem(entry,0) * u*(2*u - 1) / r2 * d",
    i="x s",
    j="y t",
    exclude_self=True,
)
ENERGY = keopsc.Reduction(
    PAIR + "near * (4*Elem(entry,0) * u*(u - 1) - Elem(entry,2)) / 2",
    i="x s",
    j="y t",
    over="ij",
    exclude_self=True,
)


def mixing_table() -> np.ndarray:
    """An entry for each pair of species, by the rules of Lorentz and Berthelot."""
    sigma, epsilon = (SIGMA[:, None] + SIGMA) / 2, np.sqrt(EPSILON[:, None] * EPSILON)
    u = (sigma / CUTOFF) ** 6
    return np.stack([epsilon, sigma**2, 4 * epsilon * u * (u - 1)], axis=2).ravel()


def main(atoms: int = 8000, steps: int = 200) -> None:
    random, per_side = np.random.default_rng(0), round(atoms ** (1 / 3))
    atoms = per_side**3
    side = (atoms / DENSITY) ** (1 / 3)
    x = np.indices([per_side] * 3).reshape(3, -1).T * side / per_side
    species = random.integers(0, 2, atoms)
    mass, table = MASS[species, None], mixing_table()
    velocity = random.standard_normal((atoms, 3)) * np.sqrt(TEMPERATURE / mass)
    fixed = {"s": species, "t": species, "table": table, "side": side, "cutoff": CUTOFF}

    force, start = FORCES(fixed, x=x, y=x), time.perf_counter()
    for step in range(steps + 1):
        if step % max(1, steps // 4) == 0:
            potential = ENERGY(fixed, x=x, y=x)[0] / atoms
            kinetic = (mass * velocity**2).sum() / 2 / atoms
            print(f"step {step:4}: {potential:.4f} + {kinetic:.4f}", end=" ")
            print(f"= {potential + kinetic:.4f} for each atom")
        velocity += STEP / 2 * force / mass
        x = (x + STEP * velocity) % side
        force = FORCES(fixed, x=x, y=x)
        velocity += STEP / 2 * force / mass
    seconds = (time.perf_counter() - start) / (steps + 1)

    bonded = keopsc.Reduction(
        "SqNorm2(Mod(x-y,side,-side/2)) < 1.5**2",
        "ArgWhere",
        i="x",
        j="y",
        exclude_self=True,
    )
    shell = bonded(x=x, y=x, side=side)
    like = keopsc.Reduction("s==t", "Mean", i="s", j="t", over="ij")
    share = like(s=species, t=species, pairs=shell)[0]
    print(f"{atoms} atoms, {1e3 * seconds:.1f} ms for a step")
    print(f"{len(shell.indices) / atoms:.1f} in the first shell, {share:.0%} alike")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
