"""This package is `run-batch`: it answers a file of OpenAI's batch lines, and can be resumed.

`run` joins the parts. `input_file` and `output_file` know the formats, and `local` or `remote`
gets the answers. Only `local` imports torch.
"""
