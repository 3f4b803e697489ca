import Forkback.Model.Files

/-! What commands do to files that may have several names. -/

namespace Forkback

inductive Command where
  /-- Writes into the file at a path, or creates one. -/
  | write (path : Path) (content : String)
  | setXattr (path : Path) (value : Option String)
  /-- Removes a file, or a directory with all that is in it. -/
  | remove (path : Path)
  /-- Makes `name` a hard link to the file at `path`, in place of what was there. -/
  | link (path name : Path)

/-- Puts a file at each of its names. -/
def place (file : File) (files : Files) : Files :=
  fun p => if p ∈ file.names then some file else files p

/-- Takes some names away, from the directory and from the files that have other names too. -/
def without (isGone : Path → Bool) (files : Files) : Files := fun p =>
  if isGone p then none
  else (files p).map fun file => { file with names := file.names.filter (!isGone ·) }

def Command.run (files : Files) : Command → Files
  | .write path content =>
    match files path with
    | some file => place { file with content } files
    | none => place { content, xattr := none, names := [path] } files
  | .setXattr path xattr =>
    match files path with
    | some file => place { file with xattr } files
    | none => files
  | .remove path => without path.isPrefixOf files
  | .link path name =>
    let rest := without (· == name) files
    match rest path with
    | some file => place { file with names := (name :: file.names).mergeSort } rest
    | none => files

def Command.target : Command → Path
  | .write path _ | .setXattr path _ | .remove path | .link _ path => path

/-- The layer that a step records for the commands that it ran. -/
def capture (commands : List Command) (stack : Stack) : Layer :=
  let among := (paths stack ++ commands.map Command.target).eraseDups
  difference among (visible stack) (commands.foldl Command.run (visible stack))

/-- Each file is at all of its names, and at no other path. -/
def Coherent (files : Files) : Prop :=
  ∀ p file, files p = some file → p ∈ file.names ∧ ∀ q ∈ file.names, files q = some file

end Forkback
