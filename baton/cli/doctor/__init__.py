"""`baton doctor`: checks whether Baton would start on this machine, and says how to fix it.

`checks.py` lists the checks. Most have a `gather_*` function that collects facts about the machine,
and a pure `judge_*` function that turns them into findings, which tests call with made-up hardware.
"""
