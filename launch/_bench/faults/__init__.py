"""The cases in which ranks die, freeze, lose their link or join, while a job trains.

Ranks run an ordinary training loop, and write each finished step to the conductor's *journal*. The
conductor causes the faults from outside, and reads its figures from the journal.
"""
