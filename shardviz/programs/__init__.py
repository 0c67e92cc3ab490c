"""Which line of my model causes this collective, and what does it cost?"""

__all__: list[str] = []
