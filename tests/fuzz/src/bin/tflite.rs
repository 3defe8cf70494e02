#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| qcc_fuzz::load("tflite", bytes));
qcc_fuzz::mutate_with!(qcc_fuzz::mutate::words);
