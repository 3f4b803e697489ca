import Lean.Elab.Command
import Forkback.Theorems

/-! Fails the build if anything rests on `sorry` or on an axiom beyond Lean's own three. -/

open Lean in
run_cmd do
  let env ← getEnv
  let modules :=
    (env.header.moduleNames.zip env.header.moduleData).filter (·.1.getRoot == `Forkback)
  let here := env.constants.foldStage2 (fun names name _ => names.push name) #[]
  for name in modules.flatMap (·.2.constNames) ++ here do
    for used in ← collectAxioms name do
      unless [``propext, ``Quot.sound, ``Classical.choice].contains used do
        throwError "{name} rests on the axiom {used}"
