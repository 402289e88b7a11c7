"""A student is the trainable form of a drafter family: a torch module that exports a checkpoint.

The forms that serve those checkpoints are in `splitflash.drafters`. The attribute names of every
module here are the keys of saved drafters and of the run folder, so they must not be renamed.

DFlash, DFlash 2 and DSpark have block students, which share `dflash.py` and the `block_*.py` files.
A `*_circuit.py` file only chooses initial weights, so a first reading can skip it.
"""

from splitflash.training.students.base import Student
from splitflash.training.students.dflash import DFlashStudent
from splitflash.training.students.dflash2 import DFlash2Student
from splitflash.training.students.dspark import DSparkStudent
from splitflash.training.students.eagle3 import Eagle3Student

STUDENTS: dict[str, type[Student]] = {
    "eagle3": Eagle3Student,
    "dflash": DFlashStudent,
    "dflash2": DFlash2Student,
    "dspark": DSparkStudent,
}
