import Lean.Data.Json
import Lean.Elab.Deriving.FromToJson
import Forkback.Model.Commands
import Forkback.Model.Repo

/-!
Runs the model. Each line of input is JSON: a request, `{"start": COMMANDS}` for a new repo, or
`{"run": [BRANCH, COMMANDS]}` for a step that records what those commands do on that branch.
Each line of output tells whether that was refused, and all that the repo then holds.
-/

open Lean (Json FromJson ToJson toJson fromJson?)
open Forkback

deriving instance FromJson for File, Change, Command, Event, Request
deriving instance ToJson for File, Message

def describeCommit (history : History) (id : Nat) : Json :=
  let snapshot := history.snapshot id
  let files := (paths snapshot).filterMap fun path =>
    (visible snapshot path).map fun file => ("/".intercalate path, toJson file)
  json% {
    parents: $(history.parents id),
    messages: $((history.replay id).messages),
    files: $(Json.mkObj files)
  }

def describe (repo : Repo) (refused : Bool) : Json :=
  let commits := ((List.range repo.nextId).filter repo.has).map fun id =>
    (toString id, describeCommit repo.history id)
  json% {
    refused: $refused,
    heads: $(Json.mkObj (repo.heads.map fun (name, id) => (name, toJson id))),
    commits: $(Json.mkObj commits)
  }

def answer (repo : Repo) (line : String) : Except String (Option Repo) := do
  let json ← Json.parse line
  if let .ok commands := json.getObjVal? "start" then
    return Repo.start (capture (← fromJson? commands) [])
  if let .ok step := json.getObjVal? "run" then
    let (branch, commands) : String × List Forkback.Command ← fromJson? step
    let stack := ((repo.head branch).map repo.history.snapshot).getD []
    return repo.attempt (.step branch (.executed (capture commands stack)))
  return repo.attempt (← fromJson? json)

def main : IO Unit := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  let mut repo := Repo.start []
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    let after ← IO.ofExcept (answer repo line)
    repo := after.getD repo
    output.putStrLn (describe repo after.isNone).compress
    output.flush
