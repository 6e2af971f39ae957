//! Misuse that would be unsound does not compile, and for the reason recorded beside each program.
//!
//! After a change in the compiler's wording, `TRYBUILD=overwrite` records the new one.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
