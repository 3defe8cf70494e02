//! The CUDA back end of qcc: a source generator, its launcher and an emulator.
