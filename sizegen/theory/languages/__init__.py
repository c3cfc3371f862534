"""Length generalisation of formal languages: regular expressions, C-RASP programs and grammars.

After Chen, Ma and Li (arXiv 2506.03085), and Yang, Bergsträßer, Zetzsche, Chiang and Lin (arXiv 2603.02238).
"""

from sizegen.theory.languages._compare import Comparison, compare
from sizegen.theory.languages._crasp_classes import OneLayer, TwoLayer
from sizegen.theory.languages._dfa_class import Complexity, DFAs, Identification, identify
from sizegen.theory.languages._grammar import Grammar
from sizegen.theory.languages._hard_programs import diophantine_program, exponential_program
from sizegen.theory.languages._limits import LimitError, Limits
from sizegen.theory.languages._parsing import ParseError
from sizegen.theory.languages._program import Program
from sizegen.theory.languages._read import to_dfa
from sizegen.theory.languages._regex import Regex
from sizegen.theory.languages._transformer import ProgramTransformer

__all__ = [
    "Comparison",
    "Complexity",
    "DFAs",
    "Grammar",
    "Identification",
    "LimitError",
    "Limits",
    "OneLayer",
    "ParseError",
    "Program",
    "ProgramTransformer",
    "Regex",
    "TwoLayer",
    "compare",
    "diophantine_program",
    "exponential_program",
    "identify",
    "to_dfa",
]
