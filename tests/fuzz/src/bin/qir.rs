#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| qcc_fuzz::load("qir", bytes));
qcc_fuzz::mutate_with!(qcc_fuzz::mutate::text);
