"""The families that can be trained, each as a torch module that saves its family's checkpoint."""

from splitflash.training.students.base import Student
from splitflash.training.students.block import DFlash2Student, DFlashStudent, DSparkStudent
from splitflash.training.students.eagle3 import Eagle3Student

STUDENTS: dict[str, type[Student]] = {
    "eagle3": Eagle3Student,
    "dflash": DFlashStudent,
    "dflash2": DFlash2Student,
    "dspark": DSparkStudent,
}
