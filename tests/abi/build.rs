//! Lists every constant, structure and field of the RDMA bindings, so that none goes unchecked.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use syn::{Field, Item, Type};

const BINDINGS: &str = "../../fabric/src/rdma/verbs/sys.rs";

/// Each type's C keyword and fields.
type Records = BTreeMap<String, (&'static str, Vec<Field>)>;

fn main() {
    println!("cargo::rerun-if-changed={BINDINGS}");
    let file = syn::parse_file(&fs::read_to_string(BINDINGS).unwrap()).unwrap();
    let (mut records, mut code) = (Records::new(), String::new());
    for item in file.items {
        let (name, keyword, fields) = match item {
            Item::Const(it) => {
                code += &format!("equal(\"{0}\", verbs::{0});\n", it.ident);
                continue;
            }
            Item::Struct(it) => (it.ident, "struct", Vec::from_iter(it.fields)),
            Item::Union(it) => (it.ident, "union", Vec::from_iter(it.fields.named)),
            _ => continue,
        };
        records.insert(name.to_string(), (keyword, fields));
    }
    for (name, (keyword, fields)) in &records {
        let is_opaque = fields.iter().any(|it| it.ident.as_ref().is_some_and(|it| it == "_unused"));
        if name == "Library" || is_opaque || is_nameless(name) {
            continue;
        }
        let both = format!("verbs::{name}, \"{keyword} {name}\"");
        code += &format!("whole!({both});\n");
        for path in paths(&records, name) {
            let named = path.split('.').filter(|it| !it.starts_with("__bindgen_anon"));
            let c = Vec::from_iter(named.map(|it| if it == "type_" { "type" } else { it }));
            code += &format!("field!({both}, {path}, {:?});\n", c.join("."));
        }
    }
    let out = Path::new(&env::var("OUT_DIR").unwrap()).join("verbs.rs");
    fs::write(out, format!("{{\n{code}}}\n")).unwrap();
}

/// C has no name for this type, so its fields are reached through the type that holds it.
fn is_nameless(name: &str) -> bool {
    name.contains("__bindgen_ty")
}

/// The way to each field of a type, as in `wr.rdma.rkey`.
fn paths(records: &Records, name: &str) -> Vec<String> {
    let of_field = |field: &Field| {
        let own = field.ident.as_ref().unwrap().to_string();
        let kind = match &field.ty {
            Type::Path(it) => it.path.get_ident().map(ToString::to_string),
            _ => None,
        };
        match kind.filter(|kind| is_nameless(kind)) {
            Some(kind) => paths(records, &kind).iter().map(|it| format!("{own}.{it}")).collect(),
            None => vec![own],
        }
    };
    records[name].1.iter().flat_map(of_field).collect()
}
