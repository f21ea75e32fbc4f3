//! Errors, as the classes of `farblock.errors`.

use farblock_core::Error;
use farblock_core::bindings::{Code, has_panicked};
use farblock_core::polled::Subsystem;
use pyo3::prelude::*;

fn raise(code: Code, message: String) -> PyErr {
    Python::attach(|py| {
        let arguments = (<&str>::from(code), code.errno(), message);
        let made = py.import("farblock.errors").and_then(|it| it.call_method1("_make", arguments));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn invalid(message: impl ToString) -> PyErr {
    raise(Code::InvalidArgument, message.to_string())
}

/// For an error on a connection, or before there is one.
pub fn failed(subsystem: Option<&Subsystem>, error: &Error) -> PyErr {
    raise(Code::of(error, subsystem.is_some_and(has_panicked)), error.to_string())
}

/// An offset or a length.
pub fn unsigned(number: i64) -> PyResult<u64> {
    let negative = |_| invalid(format!("{number} is negative. Give an offset or a length from 0"));
    number.try_into().map_err(negative)
}
