"""How history is shown to people and programs. The commands and the console share it, so that they agree.

Start with `wording`, which has the text for people. `reads` describes a recorded read, and `plain` makes
JSON-ready data of any query's result.

`causes`, `changes`, `quantities` and `reviews` each word one subject.
"""
