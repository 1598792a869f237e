//! Reads the modules of a crate: what each defines, imports and mentions outside its tests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// The segments of a path. That of a module starts with the name of its crate.
pub type Segments = Vec<String>;
pub type Modules = BTreeMap<Segments, Module>;

pub struct Import {
    /// The name that it brings into scope, or `None` for a glob.
    pub name: Option<String>,
    pub path: Segments,
    pub is_reexport: bool,
}

#[derive(Default)]
pub struct Module {
    /// The module whose file holds this one. That is itself, unless it is written inline.
    pub file: Segments,
    pub defined: BTreeSet<String>,
    /// The words in macro calls that stand for items. Any of them may be a name that the macro defines.
    pub words_in_item_macros: BTreeSet<String>,
    pub imports: Vec<Import>,
    /// Every path in its code.
    pub mentions: BTreeSet<Segments>,
    /// The names of its parameters and local variables, which hide items of the same name.
    pub variables: BTreeSet<String>,
}

/// Adds the crate that has this root file.
pub fn read_crate(modules: &mut Modules, name: &str, root: &Path) {
    read_file(modules, vec![name.into()], root, root.parent().unwrap().into());
}

fn read_file(modules: &mut Modules, path: Segments, file: &Path, folder: PathBuf) {
    let text = std::fs::read_to_string(file).unwrap_or_else(|cause| panic!("{}: {cause}", file.display()));
    let syntax = syn::parse_file(&text).unwrap_or_else(|cause| panic!("{}: {cause}", file.display()));
    modules.entry(path.clone()).or_default().file = path.clone();
    Reader { modules, path, folder, depth: 0 }.visit_file(&syntax);
}

struct Reader<'a> {
    modules: &'a mut Modules,
    path: Segments,
    /// Where the files of this module's children are.
    folder: PathBuf,
    /// How many items enclose the one that is being read.
    depth: usize,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.get_mut(&self.path).unwrap()
    }

    fn read_child(&mut self, child: &syn::ItemMod) {
        let name = child.ident.to_string();
        let folder = self.folder.join(&name);
        let path = [&self.path[..], &[name]].concat();
        let Some((_, items)) = &child.content else {
            let beside = folder.with_extension("rs");
            let file = if beside.exists() { beside } else { folder.join("mod.rs") };
            return read_file(self.modules, path, &file, folder);
        };
        let file = self.module().file.clone();
        self.modules.entry(path.clone()).or_default().file = file;
        let mut reader = Reader { modules: self.modules, path, folder, depth: 0 };
        for item in items {
            reader.visit_item(item);
        }
    }

    fn read_use(&mut self, tree: &UseTree, mut path: Segments, is_reexport: bool) {
        let name = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(&step.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.read_use(tree, path.clone(), is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => None,
            UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
                if ident != "self" {
                    path.push(ident.to_string());
                }
                match tree {
                    UseTree::Rename(renamed) => Some(renamed.rename.to_string()),
                    _ => path.last().cloned(),
                }
            }
        };
        self.module().imports.push(Import { name, path, is_reexport });
    }

    fn read_item_macro(&mut self, item: &syn::ItemMacro) {
        match &item.ident {
            // An exported macro is named as if the crate's root had it.
            Some(name) if item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export")) => {
                let path = [&["crate".into()], &self.path[1..], &[name.to_string()]].concat();
                let import = Import { name: Some(name.to_string()), path, is_reexport: true };
                self.modules.get_mut(&self.path[..1]).unwrap().imports.push(import);
            }
            Some(_) => {}
            None => {
                let words = paths_in(item.mac.tokens.clone()).into_iter().flatten();
                self.module().words_in_item_macros.extend(words);
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = heading(item);
        if is_for_tests(attributes) {
            return;
        }
        if let (Some(name), 0) = (name, self.depth) {
            self.module().defined.insert(name.to_string());
        }
        match item {
            Item::Mod(child) => return self.read_child(child),
            Item::Use(line) => {
                return self.read_use(&line.tree, Vec::new(), !matches!(line.vis, Visibility::Inherited));
            }
            Item::Macro(item) => self.read_item_macro(item),
            _ => {}
        }
        self.depth += 1;
        visit::visit_item(self, item);
        self.depth -= 1;
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.module()
            .mentions
            .insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.module().mentions.extend(paths_in(call.tokens.clone()));
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        // The parser cannot tell a variable from a constant here, but the case can.
        let name = pattern.ident.to_string();
        if name.starts_with(char::is_uppercase) {
            self.module().mentions.insert(vec![name]);
        } else {
            self.module().variables.insert(name);
        }
        visit::visit_pat_ident(self, pattern);
    }

    // The paths in these two import nothing.
    fn visit_attribute(&mut self, _: &Attribute) {}
    fn visit_visibility(&mut self, _: &Visibility) {}
}

/// An item's attributes, and the name that it defines unless it is a module.
fn heading(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        syn::Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        other => other.path().is_ident("test"),
    })
}

/// Whatever looks like a path in the tokens of a macro, which the parser leaves alone.
fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths: Vec<Segments> = Vec::new();
    let mut punctuation = String::new();
    let mut follows_path = false;
    for token in tokens {
        match token {
            TokenTree::Punct(mark) => {
                punctuation.push(mark.as_char());
                continue;
            }
            TokenTree::Ident(word) if follows_path && punctuation == "::" => {
                paths.last_mut().unwrap().push(word.to_string());
            }
            TokenTree::Ident(word) => {
                let is_member = punctuation.ends_with('.') && !punctuation.ends_with("..");
                let is_parameter = punctuation.ends_with('$') && word != "crate";
                follows_path = !(is_member || is_parameter || punctuation.ends_with("::"));
                if follows_path {
                    paths.push(vec![word.to_string()]);
                }
            }
            TokenTree::Group(group) => {
                paths.extend(paths_in(group.stream()));
                follows_path = false;
            }
            TokenTree::Literal(_) => follows_path = false,
        }
        punctuation.clear();
    }
    paths
}
