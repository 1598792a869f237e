//! Follows each path through re-exports and globs to the module that defines its item.

use super::source::{Modules, Segments};

pub enum Target {
    Module(Segments),
    /// An item that this module defines.
    ItemOf(Segments),
    /// An item of a crate outside the workspace.
    Foreign,
}

/// One meaning of a path. A path can have several, since a module and a function may share a name.
pub struct Meaning {
    pub target: Target,
    /// The modules that were asked for a name on the way.
    pub through: Vec<Segments>,
}

impl Meaning {
    fn is_module(&self) -> bool {
        matches!(self.target, Target::Module(_))
    }
}

/// Whether a name that only occurs in a macro call counts as defined there.
#[derive(Clone, Copy, PartialEq)]
enum Macros {
    DefineNothing,
    DefineTheirWords,
}

/// What a path means in a module. A local name or one from the prelude means nothing.
pub fn meanings(modules: &Modules, within: &[String], path: &[String]) -> Vec<Meaning> {
    let resolve = |macros| Resolver { modules, macros, open: Vec::new() }.path(within, path);
    let found = resolve(Macros::DefineNothing);
    if found.is_empty() { resolve(Macros::DefineTheirWords) } else { found }
}

struct Resolver<'a> {
    modules: &'a Modules,
    macros: Macros,
    /// The lookups in progress. Globs may import each other, so a lookup can lead back to itself.
    open: Vec<(Segments, String)>,
}

fn directly(target: Target) -> Meaning {
    Meaning { target, through: Vec::new() }
}

impl Resolver<'_> {
    fn path(&mut self, within: &[String], path: &[String]) -> Vec<Meaning> {
        let Some((first, rest)) = path.split_first() else { return Vec::new() };
        let mut found = self.name(within, first);
        if found.is_empty() && self.modules.contains_key(&path[..1]) {
            found.push(directly(Target::Module(vec![first.clone()])));
        }
        for name in rest {
            // Without a module, the rest of the path names a variant or a method of the item.
            let Some(Meaning { target: Target::Module(module), through }) =
                found.extract_if(.., |meaning| meaning.is_module()).next()
            else {
                break;
            };
            found = self.name(&module, name);
            for meaning in &mut found {
                meaning.through.extend_from_slice(&through);
            }
        }
        found
    }

    fn name(&mut self, within: &[String], name: &str) -> Vec<Meaning> {
        let module = |path: &[String]| vec![directly(Target::Module(path.into()))];
        match name {
            "crate" => return module(&within[..1]),
            "self" => return module(within),
            "super" => return module(&within[..within.len() - 1]),
            _ => {}
        }
        let lookup = (within.to_vec(), name.to_string());
        let mut found = Vec::new();
        let child = [within, &[name.into()]].concat();
        if self.modules.contains_key(&child) {
            found.push(directly(Target::Module(child)));
        }
        if self.modules[within].defined.contains(name) {
            found.push(directly(Target::ItemOf(within.into())));
        }
        if !self.open.contains(&lookup) {
            self.open.push(lookup);
            found.extend(self.imported(within, name));
            // A module hides no function of its name.
            if found.iter().all(Meaning::is_module) {
                found.extend(self.globbed(within, name));
            }
            self.open.pop();
        }
        let may_be_generated = self.macros == Macros::DefineTheirWords
            && self.modules[within].words_in_item_macros.contains(name);
        if found.is_empty() && may_be_generated {
            found.push(directly(Target::ItemOf(within.into())));
        }
        for meaning in &mut found {
            meaning.through.push(within.into());
        }
        found
    }

    fn imported(&mut self, within: &[String], name: &str) -> Vec<Meaning> {
        let mut found = Vec::new();
        for import in
            self.modules[within].imports.iter().filter(|import| import.name.as_deref() == Some(name))
        {
            let meanings = self.path(within, &import.path);
            if meanings.is_empty() && self.macros == Macros::DefineTheirWords {
                found.push(directly(Target::Foreign));
            }
            found.extend(meanings);
        }
        found
    }

    fn globbed(&mut self, within: &[String], name: &str) -> Vec<Meaning> {
        // Where a glob points is looked up without the other globs, which keeps the search short.
        let guard = (within.to_vec(), "*".to_string());
        if self.open.contains(&guard) {
            return Vec::new();
        }
        self.open.push(guard);
        let globs = self.modules[within].imports.iter().filter(|import| import.name.is_none());
        let sources: Vec<_> = globs.flat_map(|glob| self.path(within, &glob.path)).collect();
        self.open.pop();
        let mut found = Vec::new();
        for source in sources {
            if let Target::Module(module) = source.target
                && self.shows(&module, name, within)
            {
                found.extend(self.name(&module, name));
            }
        }
        found
    }

    /// A glob passes on the private imports of a module only to that module's descendants.
    fn shows(&self, module: &[String], name: &str, to: &[String]) -> bool {
        let mut imports = self.modules[module].imports.iter();
        to.starts_with(module)
            || !imports.any(|import| !import.is_reexport && import.name.as_deref() == Some(name))
    }
}
