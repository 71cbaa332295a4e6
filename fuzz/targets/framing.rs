//! HTTP/1 framing over real sockets, with hyper as the oracle.

#![no_main]

#[path = "../../tests/it/framing/oracle.rs"]
mod oracle;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Taken from the length, so that every input is a readable message.
    let pieces = [1 + input.len() % 13, 1];
    if input.starts_with(b"HTTP/") {
        oracle::check_response(input, &pieces, false);
        oracle::check_response(input, &pieces, true);
    } else {
        oracle::check_requests(input, &pieces);
    }
});
