//! A quantizing compiler for neural networks.
