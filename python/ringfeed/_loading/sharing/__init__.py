"""How jobs that ask for the same batch make it once between them. From the top down:

membership  a loader's `shared=True`: why it does not share, or its Member
member      one job's side of it: which batches go in trays, and how long those are kept
roster      what the jobs tell each other; it only ever decides who works, never what is delivered
identity    all that a job's batches depend on, and the files that a worker reads
trays       what a tray holds: claims, a batch and its label
directory   how a job finds another's descriptors
"""
