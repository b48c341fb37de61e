"""Reads users' data files and writes prepared tensors. Nothing here knows of any one task.

readers.py -> Record (named fields) -> columns.py -> Row (text and label cells)
... a task turns rows into Examples ...
writer.py -> DATA/<split>.safetensors, described by manifest.py
"""
