//! One line of the report: what was looked at, how it stands, and what would mend it.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    Slow,
    Missing,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub subject: String,
    pub state: State,
    /// What was found, or the cause.
    pub detail: String,
    pub fix: Option<&'static str>,
}

impl Finding {
    pub fn ok(subject: &str, detail: impl Display) -> Self {
        Self { subject: subject.into(), state: State::Ok, detail: format!("{detail:#}"), fix: None }
    }

    pub fn bad(subject: &str, state: State, cause: impl Display, fix: &'static str) -> Self {
        Self { state, fix: Some(fix), ..Self::ok(subject, cause) }
    }
}
