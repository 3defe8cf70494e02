#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // With the right size and checksum, damage gets past the header.
    let mut sealed = bytes.to_vec();
    if sealed.len() >= 24 && !sealed.len().is_multiple_of(16) {
        sealed[16..24].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
        let checksum = crc32fast::hash(&sealed[16..]);
        sealed[12..16].copy_from_slice(&checksum.to_le_bytes());
    }
    qcc_fuzz::load("qcm", &sealed);
});
qcc_fuzz::mutate_with!(qcc_fuzz::mutate::qcm);
