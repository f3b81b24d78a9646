//! A pipeline in Graphviz's DOT language.

use std::collections::BTreeSet;

use super::Stage;

/// A node for each value of the forward pass. What crosses a cut is a bold edge to its copy in the
/// next stage, and what comes back is a dashed one.
pub(super) fn draw(stages: &[Stage]) -> String {
    let mut lines =
        vec!["digraph model {".to_owned(), "  node [shape=box, style=rounded];".to_owned()];
    let node = |stage: usize, value: &str| quoted(&format!("{stage}/{value}"));
    for Stage { id, device, parameters, forward, .. } in stages {
        lines.push(format!("  subgraph cluster_{id} {{"));
        lines.push(format!("    label={};", quoted(&format!("stage {id} ({device})"))));
        for (values, shape) in [(&forward.entrance, "ellipse"), (parameters, "cylinder")] {
            let declare = |value: &String| {
                format!("    {} [label={}, shape={shape}];", node(*id, value), quoted(value))
            };
            lines.extend(values.iter().map(declare));
        }
        for op in forward.ops.iter().filter(|op| !op.inputs.is_empty()) {
            for output in &op.outputs {
                let (to, label) = (node(*id, output), quoted(&format!("{output}\n{}", op.op)));
                lines.push(format!("    {to} [label={label}];"));
                for input in BTreeSet::from_iter(&op.inputs) {
                    lines.push(format!("    {} -> {to};", node(*id, input)));
                }
            }
        }
        lines.push("  }".to_owned());
    }
    for Stage { id, forward, backward, .. } in &stages[1..] {
        for value in &forward.entrance {
            let (before, here, gradient) =
                (node(id - 1, value), node(*id, value), format!("{value}@GRAD"));
            lines.push(format!("  {before} -> {here} [style=bold];"));
            if backward.exit.contains(&gradient) {
                let label = quoted(&gradient);
                lines.push(format!(
                    "  {here} -> {before} [style=dashed, constraint=false, label={label}];"
                ));
            }
        }
    }
    lines.join("\n") + "\n}"
}

/// Quotes a name for DOT. `&` is escaped too, as Graphviz reads HTML entities in any label.
fn quoted(text: &str) -> String {
    let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", text.replace('\n', "\\n"))
}
