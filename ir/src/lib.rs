//! The typed IR of qcc: types, operators, graphs, the text form and the reference interpreter.
