use std::path::Path;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::config::parse::parse;

const TEXT: &str = "\
# The storage node.

# Databases.
[[subsystem]]
nqn = 'a'   # first

# Volumes follow.

# The log.
[[subsystem.namespace]]
id = 1
memory = '1M'   # for now

[[listener]]
address = 'tcp://127.0.0.1:0'

[[subsystem]]
nqn = 'b'
# The end.
";

fn keys(json: Json) -> Keys {
    serde_json::from_value::<serde_json::Map<_, _>>(json).unwrap().into_iter().collect()
}

fn namespace(subsystem: usize, index: usize) -> Table {
    Table::Namespace { subsystem, index }
}

#[test]
fn a_new_table_goes_under_its_subsystem_and_all_else_stays() {
    let add = Edit::Set(namespace(0, 1), keys(json!({"id": 2, "memory": "2M"})));
    let table = "[[subsystem.namespace]]\nid = 2\nmemory = \"2M\"\n\n";
    let expected = TEXT.replace("[[listener]]", &format!("{table}[[listener]]"));
    assert_eq!(apply(TEXT, std::slice::from_ref(&add)).unwrap(), expected);
    assert_eq!(apply(&expected, &[Edit::Remove(namespace(0, 1))]).unwrap(), TEXT);

    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(apply(&windows(TEXT), &[add]).unwrap(), windows(&expected));
}

#[test]
fn a_changed_value_keeps_its_comment_and_an_equal_one_its_spelling() {
    let set = |size| apply(TEXT, &[Edit::Set(namespace(0, 0), keys(json!({"memory": size})))]);
    assert_eq!(set("2M").unwrap(), TEXT.replace("'1M'", "\"2M\""));
    assert_eq!(set("1M").unwrap(), TEXT);
}

#[test]
fn a_removed_table_takes_only_its_own_comments() {
    let own = "# The log.\n[[subsystem.namespace]]\nid = 1\nmemory = '1M'   # for now\n\n";
    assert_eq!(apply(TEXT, &[Edit::Remove(namespace(0, 0))]).unwrap(), TEXT.replace(own, ""));
    let rest = apply(TEXT, &[Edit::Remove(Table::Subsystem(0))]).unwrap();
    assert!(rest.starts_with("# The storage node.\n\n[[listener]]") && rest.ends_with("end.\n"));
}

#[test]
fn the_first_table_goes_below_a_file_of_comments() {
    let add = Edit::Set(Table::Subsystem(0), keys(json!({"nqn": "a"})));
    assert_eq!(
        apply("# Read me.\n", &[add]).unwrap(),
        "# Read me.\n\n[[subsystem]]\nnqn = \"a\"\n"
    );
}

proptest! {
    /// The model: each subsystem's paths, in order.
    #[test]
    fn edits_mean_what_they_say_however_the_file_is_written(
        text in prop::sample::select(vec![
            "[[subsystem]]\nnqn = 'a'\n[[listener]]\naddress = 'tcp://h'\n[[subsystem]]\nnqn = 'b'",
            "subsystem = [{ nqn = 'a', namespace = [] }, { nqn = 'b' }] # c",
            "[[subsystem]]\r\nnqn = 'a'\r\nnamespace = [\r\n # c\r\n]\r\n[[subsystem]]\r\nnqn = 'b'\r\n",
        ]),
        steps in prop::collection::vec((0..2usize, any::<Option<prop::sample::Index>>(), "[a\"'#\\\\\n\r\t\x7f\x01é\\[\\]= ]{0,6}"), 1..12),
    ) {
        let (mut text, mut model) = (text.to_owned(), [Vec::new(), Vec::new()]);
        for (id, (subsystem, removed, name)) in (1..).zip(steps) {
            let paths = &mut model[subsystem];
            let edit = match removed.filter(|_| !paths.is_empty()).map(|it| it.index(paths.len())) {
                Some(index) => {
                    paths.remove(index);
                    Edit::Remove(namespace(subsystem, index))
                }
                None => {
                    paths.push(format!("/{id}{name}"));
                    let keys = keys(json!({"id": id, "path": paths.last()}));
                    Edit::Set(namespace(subsystem, paths.len() - 1), keys)
                }
            };
            text = apply(&text, &[edit]).unwrap();
            let config = parse(text.as_bytes(), Path::new("/f")).unwrap();
            let found = config.subsystems.iter().map(|it| Vec::from_iter(it.namespaces.iter().map(|it| it.label())));
            prop_assert_eq!(Vec::from_iter(found), &model);
        }
    }
}
