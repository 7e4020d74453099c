"""Plans are run to a green branch while agents misbehave and Lattice is killed."""
