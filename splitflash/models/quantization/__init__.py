"""Reads quantized checkpoints into `Quantized` weights, which stay packed.

config.py            what a checkpoint's config tells the loader
parse*.py            how each library writes that config, and what we refuse
reader.py            tells a module's layout from its tensors, and reads FP8, NVFP4 and MXFP4
integer_reader.py    reads INT8 and INT4, with the bit layouts of `bit_fields.py`
integer_survey.py    what must be known of all integer modules before the first is read
stored.py            checked access to the tensors, for both readers
"""
