//! What a file's leaf columns are called.

use parquet::basic::{ConvertedType, Repetition};
use parquet::schema::types::{SchemaDescriptor, Type};

/// Each leaf's path, without the groups that only wrap a list or a map.
pub(super) fn of_leaves(schema: &SchemaDescriptor) -> Vec<String> {
    let mut names = Vec::new();
    for field in schema.root_schema().get_fields() {
        add_leaves(field, field.name(), &mut names);
    }
    names
}

fn add_leaves(node: &Type, name: &str, names: &mut Vec<String>) {
    use ConvertedType::{LIST, MAP, MAP_KEY_VALUE};
    if node.is_primitive() {
        return names.push(name.to_owned());
    }
    match (node.get_basic_info().converted_type(), node.get_fields()) {
        (LIST, [items]) if is_repeated(items) => add_leaves(element(node, items), name, names),
        (MAP | MAP_KEY_VALUE, [entries]) if is_repeated(entries) => {
            add_leaves(entries, name, names)
        }
        (_, members) => {
            members.iter().for_each(|it| add_leaves(it, &format!("{name}.{}", it.name()), names))
        }
    }
}

/// A list's element type. The repeated group usually wraps it, but in older writers' files it is
/// the element itself. These are Parquet's rules for telling the two apart.
fn element<'a>(list: &Type, items: &'a Type) -> &'a Type {
    if items.is_primitive()
        || items.name() == "array"
        || items.name().strip_suffix("_tuple") == Some(list.name())
    {
        return items;
    }
    match items.get_fields() {
        [only] if !is_repeated(only) => only,
        _ => items,
    }
}

fn is_repeated(node: &Type) -> bool {
    let info = node.get_basic_info();
    info.has_repetition() && info.repetition() == Repetition::REPEATED
}

/// The leaves of a Spark ML vector, in order.
pub(super) const VECTOR: [&str; 4] = [".type", ".size", ".indices", ".values"];

/// The name of the Spark ML vector whose leaves are the first of `names`.
pub(super) fn vector_name(names: &[String]) -> Option<&str> {
    let (name, members) = (names.first()?.strip_suffix(VECTOR[0])?, names.get(..VECTOR.len())?);
    let is_member = |(leaf, member): (&String, &str)| leaf.strip_suffix(member) == Some(name);
    members.iter().zip(VECTOR).all(is_member).then_some(name)
}

/// A second name for a leaf within a list. It is that of the top-level field if that has no other
/// leaf, and otherwise the leaf's path without the parts that are named like wrappers.
pub(super) fn short_name(schema: &SchemaDescriptor, leaf: usize) -> Option<String> {
    const WRAPPERS: [&str; 7] =
        ["list", "element", "item", "array", "bag", "array_element", "key_value"];
    let column = &schema.columns()[leaf];
    if column.max_rep_level() == 0 {
        return None;
    }
    let root =
        |leaf: usize| (leaf < schema.num_columns()).then(|| schema.get_column_root_idx(leaf));
    let alone = [leaf.wrapping_sub(1), leaf + 1].iter().all(|other| root(*other) != root(leaf));
    let (top, below) = column.path().parts().split_first()?;
    let named = below.iter().filter(|part| !alone && !WRAPPERS.contains(&part.as_str()));
    Some(named.fold(top.clone(), |name, part| format!("{name}.{part}")))
}

#[cfg(test)]
mod tests {
    use parquet::schema::parser::parse_message_type;

    use super::*;

    #[test]
    fn only_the_groups_of_lists_and_maps_are_left_out() {
        let list = |name: &str, items: &str| format!("optional group {name} (LIST) {{ {items} }}");
        let wrapped = |element: &str| format!("repeated group list {{ {element} }}");
        let tags = list("tags", &wrapped("optional int32 element;"));
        let pair = "required int32 key; optional int32 value;";
        for (field, expected) in [
            (tags.clone(), "tags"),
            (list("a", &wrapped(&tags)), "a"),
            (format!("optional group user {{ {tags} }}"), "user.tags"),
            (list("a", &wrapped("optional group item { optional int32 id; }")), "a.id"),
            (
                list(
                    "a",
                    &wrapped("optional group e { optional int32 item; optional int32 bag; }"),
                ),
                "a.item a.bag",
            ),
            (list("a", "repeated int32 array;"), "a"),
            (list("a", "repeated group bag { optional int32 array_element; }"), "a"),
            (list("a", "repeated group array { required int32 id; }"), "a.id"),
            (list("a", "repeated group a_tuple { required int32 id; }"), "a.id"),
            (list("a", "repeated group e { required int32 x; required int32 y; }"), "a.x a.y"),
            (list("a", "repeated group array (LIST) { repeated int32 array; }"), "a"),
            ("repeated group a { required int32 list; }".to_owned(), "a.list"),
            (
                format!(
                    "optional group m (MAP) {{ repeated group map (MAP_KEY_VALUE) {{ {pair} }} }}"
                ),
                "m.key m.value",
            ),
        ] {
            let schema = parse_message_type(&format!("message rows {{ {field} }}")).unwrap();
            assert_eq!(of_leaves(&SchemaDescriptor::new(schema.into())).join(" "), expected);
        }
    }
}
