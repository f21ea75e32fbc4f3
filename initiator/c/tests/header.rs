//! The header is what the source gives. With `FARBLOCK_WRITE_HEADER` set, this writes it.

use std::{env, fs};

#[test]
fn the_header_is_generated_from_the_source() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    let mut generated = Vec::new();
    builder.with_src("../core/src/bindings/code.rs").generate().unwrap().write(&mut generated);
    if env::var_os("FARBLOCK_WRITE_HEADER").is_some() {
        fs::write("include/farblock.h", &generated).unwrap();
    }
    assert!(fs::read("include/farblock.h").unwrap() == generated, "run `make header`");
}
