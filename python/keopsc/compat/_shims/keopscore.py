"""Stands where a child interpreter looks for keopscore, and gives its place to keopsc."""

import sys

import keopsc.compat

del sys.modules[__name__]
keopsc.compat.install()
