//! Finding the values that a run is asked to dump, fetch or keep, before it starts.

use oxteam_base::{Error, Result, names};
use oxteam_engine::{Program, Role, ValueId};

/// Says why a value cannot be used, if it cannot.
type Refusal<'a> = &'a dyn Fn(ValueId) -> Option<&'static str>;

/// The values that are named in the list under the config's `key`.
pub(super) fn resolve(
    program: &Program,
    given: &[String],
    key: &str,
    refusal: Refusal<'_>,
) -> Result<Vec<ValueId>> {
    names::resolve(given, key, |name| find(program, name, refusal))
}

pub(super) fn find(program: &Program, name: &str, refusal: Refusal<'_>) -> Result<ValueId> {
    let problem = match program.find(name).map(|id| (id, refusal(id))) {
        Some((id, None)) => return Ok(id),
        Some((_, Some(reason))) => format!("`{name}` {reason}"),
        None if name.strip_suffix("@GRAD").is_some_and(|of| program.find(of).is_some()) => {
            format!(
                "`{name}` does not exist, as only floats that the loss depends on have a gradient"
            )
        }
        None => format!("no value is named `{name}`"),
    };
    let valid = program
        .value_ids()
        .filter(|id| refusal(*id).is_none() && program.role(program.primal(*id)) != Role::Internal);
    let known = names::suggest(name, valid.map(|id| program.name(id)));
    Err(Error::config(format!("{problem}; {known}")))
}

/// Why a value cannot be read after a step, if it cannot.
pub(super) fn unreadable(program: &Program, id: ValueId, training: bool) -> Option<&'static str> {
    match (program.role(id), program.role(program.primal(id))) {
        (Role::Gradient(_), Role::Table(_)) => {
            Some("covers only the rows of one batch (use the @GRAD of its embedding layer)")
        }
        (Role::Gradient(_), _) if !training => Some("is a gradient, which only training computes"),
        _ => None,
    }
}

/// The values of `trainer.keep`. Error keys are relative to the section.
pub fn kept_values(program: &Program, given: &[String]) -> Result<Vec<ValueId>> {
    resolve(program, given, "keep", &|id| unreadable(program, id, true))
}

pub(super) fn is_parameter(program: &Program, id: ValueId) -> bool {
    matches!(program.role(program.primal(id)), Role::Param(_) | Role::Table(_))
}
