"""The two promises, proved against each release: its callers go on working, and its data opens.

Each release's lattice.py comes from git history. What it answers is recorded, and today's file must
answer the same, as far as that release's user docs showed it: routes, fields, errors, flags,
variables and exit codes. LATTICE_CANDIDATE names a file to check in place of lattice.py.
"""
