//! The manual's links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use putlane_tests::paths::root;

fn pages() -> impl Iterator<Item = PathBuf> {
    let files = |folder| root().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = [".", "docs", "docs/contributing", "examples/jacobi"].into_iter().flat_map(files);
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    text.lines().filter_map(|line| line.strip_prefix('#')).any(|heading| {
        let words = heading.trim_start_matches('#').trim().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "") == anchor
    })
}

#[test]
fn every_link_has_its_file_and_its_heading() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in pages() {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split_once(')').unwrap().0;
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !has_heading(&target, anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
            links += 1;
        }
    }
    assert!(links > 100 && broken.is_empty(), "of {links}:\n{}", broken.join("\n"));
}
