"""Conversations: from the formats that they are published in to the text that a model learns.

Row -> formats.py -> Conversation (conversation.py)
Conversation -> template.py -> text, as the model's chat template writes it
turns.py: for one reply, the prompt that the model is given and what it then writes
typed_marks.py: keeps the template's marks as plain text where a message quotes them
transcripts.py: a conversation's turns, checked for lost parts and joined into texts to train on
"""
