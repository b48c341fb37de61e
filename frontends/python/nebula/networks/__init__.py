"""The PyTorch side of the tasks in `tasks/parts.py`: what each adds to a Hugging Face model."""
