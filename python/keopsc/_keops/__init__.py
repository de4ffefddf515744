"""The interface of pykeops, for any array library. `keopsc.numpy` and `keopsc.torch` each bind it to theirs."""
