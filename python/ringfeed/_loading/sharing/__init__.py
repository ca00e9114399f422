"""How jobs that ask for the same batch make it once between them. From the top down:

membership  a loader's `shared=True`: why it does not share, or its Member
member      one job's side of it: which batches go in trays, and how long those are kept
roster      what the jobs tell each other: where each is, and whose batches it has found equal
first_reads the files that a job's own workers go by
trays       what a tray holds: claims, a batch and its label
sources     the files and the shared memory that each batch was made from
identity    all else that a job's batches depend on
directory   how a job finds another's descriptors
"""
