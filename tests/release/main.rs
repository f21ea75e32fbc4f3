//! Installing Farblock as its users do. `make test-install`, a part of `make test-release`, runs these.

mod install;
mod package;
