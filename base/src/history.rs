//! The names of the slots that a dataset makes from a log of events, and that presets read.

/// The items before a row's, in their order.
pub fn history(item: &str) -> String {
    format!("{item}.history")
}

/// For each item of a history, the time since its first.
pub fn seconds(history: &str) -> String {
    format!("{history}.seconds")
}

/// The items that all queries of a batch choose among.
pub fn candidates(item: &str) -> String {
    format!("{item}.candidates")
}

/// For each candidate, the logarithm of its chance to be one.
pub fn log_q(candidates: &str) -> String {
    format!("{candidates}.log_q")
}

/// The place of each query's target among the candidates.
pub fn next(item: &str) -> String {
    format!("{item}.next")
}

/// The factor that makes a batch's mean loss that of its targets.
pub fn next_weight(item: &str) -> String {
    format!("{item}.next_weight")
}

/// 1 for an event, and 0 for a random item in its place.
pub fn label(item: &str) -> String {
    format!("{item}.label")
}
