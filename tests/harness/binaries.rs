//! Where the programs under test are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

/// The variable that names a folder of binaries to test, in place of building them.
pub(crate) const VARIABLE: &str = "FARBLOCK_BINARIES";

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is in a workspace")
}

/// The folder that holds `farblockd` and `farblock`. The first call brings them up to date.
pub fn binaries() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os(VARIABLE).map_or_else(build, PathBuf::from));
    &FOLDER
}

/// With the tests, so that features unify as they did for the calling test.
fn build() -> PathBuf {
    let output = Command::new(env!("CARGO"))
        .args([
            "build",
            "--workspace",
            "--bins",
            "--lib",
            "--tests",
            "--message-format=json-render-diagnostics",
        ])
        .current_dir(repository())
        .output()
        .expect("cargo starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .flatten()
        .filter(|message| message["profile"]["test"] == false)
        .find_map(|message| Some(Path::new(message["executable"].as_str()?).parent()?.into()))
        .expect("the workspace has binaries")
}
