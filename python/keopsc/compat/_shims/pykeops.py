"""Stands where a child interpreter looks for pykeops, and gives its place to keopsc."""

import sys

import keopsc.compat

del sys.modules[__name__]
keopsc.compat.install()
