"""Runs the user's tools and environments, and reads and writes an episode's turns. docs/agents.md is the manual.

In a host, `service.py` takes the runner's calls, and has an `Instance` (`instance.py`) for each episode. `lanes.py` and
`stand_ins.py` see to the threads. In the runner, `replies.py` parses a reply and `turn_tokens.py` tokenizes the answer.

There are two kinds of environment: TRL's, whose methods are tools, and one with `reset(row)` and `step(text)`.

- **A new kind of environment** is recognised in `definitions.py`, beside `takes_steps`, and called by `Instance`.
  If its turns are neither tool calls nor steps, `Runner.answer` in `../runner.py` needs a branch for them too.
- **A model's new way of writing tool calls** goes in `call_forms.py`.
"""
