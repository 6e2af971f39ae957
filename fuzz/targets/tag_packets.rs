#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    uct_tests::fuzz::tag_packets(input);
});
