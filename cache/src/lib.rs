//! Internal to keopsc.
