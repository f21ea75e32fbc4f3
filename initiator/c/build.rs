fn main() {
    // Threads and fork handlers outlast a `dlclose`, so the library stays loaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libfarblock.so.0,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
