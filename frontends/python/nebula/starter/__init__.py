"""`nebula init`: from a model's name and a data file to a first job.

files.py finds the splits, survey.py looks at a table's columns, roles.py gives them their parts,
recipe.py picks the numbers, and draft.py joins all that into a job, which job_text.py writes.
"""
